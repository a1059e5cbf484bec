"""Monitoring jobs from outside, through the reports that their engines write."""
