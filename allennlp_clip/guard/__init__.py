"""Acts on a run that goes wrong: it warns, stops or rolls back."""
