fetch: { run: "shop:fetch", schedule: "0 * * * *" }
publish: { run: "shop:publish", after: [fetch] }
backup: { run: "shop:backup", schedule: "30 2 * * MON-FRI", timezone: Europe/Berlin, catch_up: 6h }
