"""What every other package stands on: specs, errors, argument checks and the cache."""
