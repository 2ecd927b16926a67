"""One package an op: its public function, its contract, and a module for each back end."""
