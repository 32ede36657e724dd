name: Scheduled tasks
on:
  schedule:
    - cron: "0 * * * *"
    - cron: "30 2 * * MON-FRI"
permissions:
  contents: read
jobs:
  tick:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - run: pip install -r requirements.txt
      - run: cronroute tick jobs.py --cron "$SCHEDULE" --namespace shop
        env:
          SCHEDULE: ${{ github.event.schedule }}
          CRONROUTE_STORE: ${{ secrets.REDIS_URL }}
