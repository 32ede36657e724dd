Transform: AWS::Serverless-2016-10-31
Parameters:
  RedisUrl: { Type: String, NoEcho: true }
Resources:
  Tasks:
    Type: AWS::Serverless::Function
    Properties:
      Runtime: python3.13
      CodeUri: package/
      Handler: app.main
      Timeout: 120
      Environment:
        Variables: { REDIS_URL: !Ref RedisUrl }
      Events:
        Tick:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: cron(*/15 * * * ? *)
            Input: '{"time": "<aws.scheduler.scheduled-time>", "cron": "cron(*/15 * * * ? *)"}'
        Order:
          Type: SQS
          Properties:
            Queue: !GetAtt Orders.Arn
            FunctionResponseTypes: [ReportBatchItemFailures]
  Orders:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: orders
      VisibilityTimeout: 720
      RedrivePolicy: { deadLetterTargetArn: !GetAtt FailedOrders.Arn, maxReceiveCount: 5 }
  FailedOrders:
    Type: AWS::SQS::Queue
    Properties:
      MessageRetentionPeriod: 1209600
