"""The instruments: bench, ab, calibrate and doctor."""
