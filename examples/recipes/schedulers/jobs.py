from cronroute import CronHandler

handler = CronHandler()


@handler.task("0 * * * *")
def fetch():
    return ["order 1", "order 2"]


@handler.task(after=[fetch])
def publish(ctx):
    print("publishing", len(ctx.results["fetch"]), "orders")


@handler.task("30 2 * * MON-FRI")
def backup():
    print("backing up")
