"""Running trained models: predictors, detectors, precision and export."""
