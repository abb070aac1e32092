"""What ``python -m jaxdense`` runs."""
