"""Where ticks and events come from. Each host only translates."""
