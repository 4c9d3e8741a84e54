"""Write a run's model for use in other programs."""
