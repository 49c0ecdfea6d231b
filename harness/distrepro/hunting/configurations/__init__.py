"""What `hunt --config` runs for a configuration file, and which of its settings that exercises."""
