"""What every operation goes through: read, plan, run, measure, publish."""
