"""Turns a row of demonstrations or pairs into token ids and loss masks, by each convention."""
