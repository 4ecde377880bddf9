"""Model presets, installed as the package `tank_presets`."""
