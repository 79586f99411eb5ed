"""The running mesh. docs/architecture.md says what each part owns, and may touch."""
