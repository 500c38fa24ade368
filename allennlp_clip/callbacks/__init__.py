"""Everything that happens around clipping. `pipeline.py` lists these in their order."""
