"""What is installed, and whether it works.

Plugins and the runtime are loaded only in child processes, where a crash or a hang is a finding.
"""
