"""What every layer shares: errors, callers, settings, keys, time and telemetry."""
