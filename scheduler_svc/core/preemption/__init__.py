"""Who yields room (`victims`), and how (`modes`)."""
