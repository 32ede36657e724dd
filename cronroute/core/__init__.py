"""From a tick or an event to a report: router, graph, claim, middleware, task."""
