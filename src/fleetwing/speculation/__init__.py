"""Draft tokens. They decide how fast an answer comes, and never what it says."""
