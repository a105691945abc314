"""From a program to an executable and its verified memory plan."""
