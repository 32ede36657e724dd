"""Once per instant across replicas: claims, leases, catch-up and history, over any store."""
