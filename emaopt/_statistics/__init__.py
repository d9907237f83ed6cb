"""Statistics of data, series and gradients."""
