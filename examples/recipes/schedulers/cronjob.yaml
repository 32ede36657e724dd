apiVersion: batch/v1
kind: CronJob
metadata:
  name: shop-hourly
spec:
  schedule: "0 * * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Allow # the store keeps each task from overlapping itself
  startingDeadlineSeconds: 1800
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: tick
              image: registry.example.com/shop:1.0
              command: [cronroute, tick, jobs.py]
              args: ["--cron=0 * * * *", "--kubernetes-job=$(JOB_NAME)", "--namespace=shop"]
              env:
                - name: JOB_NAME
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
                - name: CRONROUTE_STORE
                  valueFrom:
                    secretKeyRef: { name: shop, key: redis-url }
