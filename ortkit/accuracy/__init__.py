"""How two outputs differ. `metrics` measures, and a policy in `tolerance` says how much may."""
