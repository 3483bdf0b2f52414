"""The loop that partitions, builds, checks and times, and the policies that steer it."""
