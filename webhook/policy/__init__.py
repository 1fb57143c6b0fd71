"""From text to a validated, compiled and indexed policy. Pure."""
