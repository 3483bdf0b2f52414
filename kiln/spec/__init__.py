"""What a caller asks for and what it gets back: hints, options, requests, jobs and reports."""
