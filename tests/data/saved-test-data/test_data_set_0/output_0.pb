BboxesJ`LBµBòxB‹ÊšB†lBGÂB?dŠB`iBÐBÒAœ.BeÌaBÙP¯Ap?*B|–A½¸
B:ò±BÕþŠB‰mAþÙ`B*—oBwBMBÛT‰B°ß¼A