"""What tells a user what runs: ``python -m jaxdense``, and `explain`."""
