"""What the frameworks' modules, such as shardline.accelerate, are made of."""
