"""What every folder needs: checks of arguments, and two small helpers."""
