"""The workloads that turn stored waveforms into log-mels: their settings, their peers and their check."""
