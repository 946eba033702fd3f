"""What scores a candidate."""

__all__: list[str] = []
