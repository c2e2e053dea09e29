"""Results as text, JSON, JUnit and HTML. It sees only data, and runs nothing."""
