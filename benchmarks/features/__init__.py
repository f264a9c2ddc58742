"""What each decoding feature does to speed."""
