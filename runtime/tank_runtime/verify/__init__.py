"""`tank verify`: holds a bundle against a run of the eager model that `tank_export` recorded."""
