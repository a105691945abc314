"""What the exports of all backends share: the manifest, the stored weights, and the loaded engine."""
