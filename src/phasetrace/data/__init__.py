"""Read users' data from files, folders and the hub: probe texts, training examples, features and scores."""
