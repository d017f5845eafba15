"""Mixed load, dying clients and bad requests against one server, for as long as asked."""
