"""The parts that models are built from. They own sharding and loading."""
