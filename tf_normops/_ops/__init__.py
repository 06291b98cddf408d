"""A module for each op: its public function, its record, its gradient and its stock form."""
