"""Whether a model fits: a dry run for its activations, and the core's plan for the rest."""

from .plan import Plan, plan

__all__ = ["Plan", "plan"]
