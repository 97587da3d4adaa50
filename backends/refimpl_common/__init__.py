"""What the tuned backends share."""
