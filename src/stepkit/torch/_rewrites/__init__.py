"""Changes to how a step computes, for one that would not fit otherwise. The engine knows nothing of them."""
