"""The process that runs steps. It keeps nothing that cannot be recomputed."""
