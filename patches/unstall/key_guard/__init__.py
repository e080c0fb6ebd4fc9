"""The check that the ranks' `sync_dist` keys pair up. Start at `guard`."""
