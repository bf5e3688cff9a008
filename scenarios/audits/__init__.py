"""Put questions to stored messages: settings, then the attack, then scores and verdicts."""
