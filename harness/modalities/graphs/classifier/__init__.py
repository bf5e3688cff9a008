"""`GATClassifier`, a scikit-learn estimator for the nodes of one graph."""
