"""Shows the extension what passes no c10d operator. Each module hooks one part of torch or Python."""
