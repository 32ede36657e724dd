"""Finding a schedule's runs, on the wall clock and then in a time zone."""
