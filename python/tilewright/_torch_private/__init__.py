"""All of Tilewright's uses of PyTorch's private API, one file for each part of PyTorch.

Private API can change in any release, and some changes would make Tilewright silently wrong. So
each file states what it assumes, and tests it on first use.
"""
