"""What the strategies of Lightning's two packages and of Fabric share."""
